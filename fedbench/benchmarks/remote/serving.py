from fedbench.deployment.serving import answer, serve, serve_in

__all__ = ["answer", "serve", "serve_in"]
