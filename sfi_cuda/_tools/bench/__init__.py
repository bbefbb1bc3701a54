"""What `sfi-cuda bench` measures."""
