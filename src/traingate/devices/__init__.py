"""What differs between accelerator vendors."""
