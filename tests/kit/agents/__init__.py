"""Agents and environments as their libraries' users write them. None of them knows of rollswarm."""
