"""The paper's figures and tables, and three studies that go beyond them."""
