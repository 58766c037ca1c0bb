"""NVFlare as a transport: its simulator, and a job for a provisioned system."""
