"""Many environments stepped as one, by interchangeable back ends."""
