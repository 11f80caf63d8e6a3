"""The Python objects behind a model: recording them, following its code, and putting them back."""
