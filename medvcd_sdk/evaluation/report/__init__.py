"""Tables, plots and a page that set each method beside plain decoding."""
