"""Ray's import path for deployments and applications."""

from sunglint.serve._definition.deployment import Application, Deployment, deployment

__all__ = ["Application", "Deployment", "deployment"]
