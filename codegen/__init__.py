"""IR to shader text and a manifest. It knows the four targets, and no driver."""
