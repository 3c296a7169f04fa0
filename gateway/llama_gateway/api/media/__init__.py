"""Images, audio and video inside requests."""
