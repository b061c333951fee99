"""Makes a store, and changes it: adds scans, updates labels and withdraws patients."""
