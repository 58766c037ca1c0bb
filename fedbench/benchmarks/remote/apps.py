from fedbench.deployment.apps import answer

__all__ = ["answer"]
