"""The steps of revision 0006. Like any migration, they use no other code of ours, which may change."""
