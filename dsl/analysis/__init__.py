"""Facts about IR that passes and checks share. Nothing here changes a kernel."""
