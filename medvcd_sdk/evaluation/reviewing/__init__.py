"""From a table of images and reports to a worklist: `medvcd verify --data`."""
