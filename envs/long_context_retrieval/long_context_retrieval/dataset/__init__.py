"""Questions, and the papers they are about."""
