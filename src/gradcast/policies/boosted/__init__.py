"""Look-ahead plus boosted trees that forecast each row's future gradient, blended online."""
