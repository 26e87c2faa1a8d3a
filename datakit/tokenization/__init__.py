"""Tokenizers, the engines that run them, and chat templates."""
