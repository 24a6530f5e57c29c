"""Readable messages about serious incidents, sent through Apprise. docs/notifications.md describes the rules."""
