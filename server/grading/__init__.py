"""Result comparison and hidden database variants."""
