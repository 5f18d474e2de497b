"""One reader for each file format. A reader lists what a file holds; discovery assigns roles."""
