from tests.daily.conftest import model_directory, new_directory

__all__ = ["model_directory", "new_directory"]
