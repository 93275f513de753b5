"""The paper's figures and tables, and the studies that go beyond them."""
