"""Labels of a whole scan: classes and measurements."""
