"""What a model's result for a scan rests on: heat maps, and similar scans."""
