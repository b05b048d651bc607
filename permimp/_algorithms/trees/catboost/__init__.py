"""CatBoost: its binary format, its category statistics, and the walks over its trees."""
