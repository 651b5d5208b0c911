"""Head anatomy by age: tissues, growth, contrast, the atlas, templates and registration."""
