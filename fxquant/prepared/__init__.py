"""What a prepared model does when it is called."""
