"""The masks and the layers' surfaces that were drawn on scans, in the files that people save them in."""
