"""Multimodal computational pathology on Ray."""
