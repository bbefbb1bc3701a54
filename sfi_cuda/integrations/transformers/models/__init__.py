"""What single families of models need."""
