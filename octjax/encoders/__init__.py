"""A run or an untrained network as something that embeds scans."""
