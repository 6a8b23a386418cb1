"""Where the objects of a store lie: a folder, an S3 bucket or a web server."""
