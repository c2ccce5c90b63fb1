"""What stands between callers and Triton's HTTP ports. The API shares its rules of access."""
