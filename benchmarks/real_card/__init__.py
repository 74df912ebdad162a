"""The card check: billet on a real card against stock llama-server, with no need of a network."""
