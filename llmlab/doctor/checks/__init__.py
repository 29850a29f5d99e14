"""One small function for each code. It takes an `Exam` or a `Run`, and yields its findings."""
