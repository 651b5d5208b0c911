"""Each processing step as one typed function, free of Nipype and BIDS."""
