"""A traced conditional as data, and questions about jaxprs."""
