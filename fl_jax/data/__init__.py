"""From a prepared corpus to clients, and on to padded waves of features."""
