"""What a transformer does to its tokens around attention: embedding, rotation, and heads."""
