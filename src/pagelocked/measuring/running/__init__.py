"""Running scripts, twins and GPU tests, each in processes of its own."""
