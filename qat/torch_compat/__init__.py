"""Every use of a private PyTorch interface.

Nothing private is needed to import this package. If a release has changed an interface, only the
feature that relies on it fails, with a message that says so.
"""
