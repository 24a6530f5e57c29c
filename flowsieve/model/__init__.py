"""A trained model: its bundle, feature plan, scoring engines and reasons."""
