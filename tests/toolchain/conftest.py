from runtime.conftest import temporary_cache

__all__ = ["temporary_cache"]
