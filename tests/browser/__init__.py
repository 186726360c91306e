"""Headless Chromium, whose WGSL compiler is stricter than wgpu's."""
