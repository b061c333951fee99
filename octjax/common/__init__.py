"""Small parts that every folder may use, and that know nothing of scans."""
