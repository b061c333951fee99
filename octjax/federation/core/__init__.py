"""Clients, the server, their messages and the strategies, and a simulation of them on one store."""
