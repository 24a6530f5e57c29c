"""Access control: the Host check, authentication, forgery protection, size limits and security headers."""
