"""What a request leaves behind: a `Run` and its `Step`s, and how they are saved."""
