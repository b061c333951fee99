"""Changes to a store: added scans, withdrawn patients, and splits carried to a new store."""
