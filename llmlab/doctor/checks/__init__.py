"""The checks. Each is a small function that takes an `Exam` or a `Run`, and yields its findings."""
