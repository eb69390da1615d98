"""Envs written against envserver.h."""
