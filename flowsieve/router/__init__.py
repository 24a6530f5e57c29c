"""Second opinions on borderline flows."""
