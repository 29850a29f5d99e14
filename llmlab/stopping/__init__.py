"""When a reply ends, and which of its text is safe to send."""
