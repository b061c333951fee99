"""Federation between hospitals, each in a process of its own: FLARE, kits and a site's rules."""
